"""`jaxquant run`, `compare`, and `convert` where it runs the model."""

import heapq
import io
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from jaxquant._cli.main import main
from jaxquant._cli.texts import read_text, token_rows
from jaxquant._ptq.journal import Journal

llm = pytest.importorskip("jaxquant.llm")

TEXT = heapq.__about__[:1100]


@pytest.fixture
def run(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder.parent)
    folder.with_name("text").write_text(TEXT, encoding="utf-8")

    def run(line):
        main(line.split())
        run.errors = (printed := capsys.readouterr()).err
        return printed.out

    return run


def divergence(path):
    """From the float model, on its own texts. It shares no code with `compare`."""
    exact, small = llm.load("model"), llm.load(path)
    rows = token_rows(exact, TEXT, 1024)
    p, q = (jax.nn.log_softmax(jax.jit(lm.apply)(lm.params, rows)) for lm in (exact, small))
    return float((np.exp(p) * (p - q)).sum(-1).mean())


def test_run_answers_and_gives_its_speed(run):
    answer = "".join(llm.load("model").generate("Hi", max_tokens=6))
    assert run("run model --max-tokens 6 Hi") == f"{answer}\n"
    assert re.fullmatch(r"\(6 tokens, [\d.]+ a second\)\n", run.errors)


def test_a_chat_remembers_its_turns(run, monkeypatch):
    lm, messages = llm.load("model"), []
    for line in "Hi", "More":
        messages.append({"role": "user", "content": line})
        answer = "".join(lm.generate(messages, max_tokens=6))
        messages.append({"role": "assistant", "content": answer})
    monkeypatch.setattr("sys.stdin", io.StringIO("\ufeffHi\r\n\nMore\n"))
    assert run("run model --max-tokens 6").splitlines() == [m["content"] for m in messages[1::2]]


def test_a_model_cannot_command_the_terminal(run, monkeypatch):
    monkeypatch.setattr(llm.LanguageModel, "generate", lambda *_, **__: ["\x1b[2J", "a\tb\n"])
    assert run("run model Hi") == "\\x1b[2Ja\tb\n\n"


def test_compare(run):
    run("convert model small.gguf --weights Q4_0")
    report = run("compare model small.gguf --data text --tokens 1024")
    assert float(re.search(r"KL divergence +(\S+)", report)[1]) == pytest.approx(
        divergence("small.gguf"), abs=2e-4
    )
    shares = list(map(float, re.findall(r"(\S+)% +[48]\.50 +\S+weight", report)))
    assert len(shares) == 9
    assert shares == sorted(shares, reverse=True)


@pytest.mark.parametrize("out", ["out.gguf", "out"])
def test_gptq_loses_less_at_the_same_size(run, folder, out):
    sizes, losses = [], []
    for options in "", "--method GPTQ --data text":
        run(f"convert model {out} --weights int4 --force {options}")
        sizes.append(sum(tensor.nbytes for tensor in jq.load_checkpoint(out).values()))
        losses.append(divergence(out))
    assert sizes[0] == sizes[1]
    assert losses[1] < 0.7 * losses[0]
    assert not folder.with_name(f"{out}.progress").exists()


def test_a_float_gguf_file_gets_a_budget_on_its_own_texts(run):
    run("convert model float.gguf")
    run("convert float.gguf small.gguf --bits 6 --tokens 256")
    tensors = jq.load_checkpoint("small.gguf").values()
    assert 5 < 8 * sum(t.nbytes for t in tensors) / sum(t.size for t in tensors) <= 6


def test_an_interrupted_conversion_of_a_tied_model_goes_on(run, rewrite, monkeypatch):
    def as_published(weights):
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
        return {name: x.astype(jnp.bfloat16) for name, x in weights.items()}

    def put(journal, name, *args, **notes):
        kept.append(name)
        real_put(journal, name, *args, **notes)
        if len(kept) == stop:
            raise KeyboardInterrupt

    rewrite(as_published, tie_word_embeddings=True)
    real_put, kept, stop = Journal.put, [], 3
    monkeypatch.setattr(Journal, "put", put)
    command = "convert model %s --weights Q4_0 --method gptq --data text --quiet"
    with pytest.raises(SystemExit, match="130"):
        run(command % "resumed.gguf")
    assert not Path("resumed.gguf").exists()
    run(command % "resumed.gguf")
    assert len(kept) == len(set(kept)) > stop
    assert run(command % "whole.gguf") == run.errors == ""
    assert Path("resumed.gguf").read_bytes() == Path("whole.gguf").read_bytes()
    assert "output.weight" not in jq.load_checkpoint("whole.gguf")


def test_what_cannot_be_written_is_refused_before_the_work(run, rewrite, monkeypatch):
    run("convert model small.gguf --weights Q4_0")
    monkeypatch.setattr(llm, "load", pytest.fail)
    with pytest.raises(SystemExit, match="needs a float model"):
        run("convert small.gguf out.gguf --bits 4")
    rewrite(sliding_window=4)
    for options in "--bits 5", "--weights q4_0 --method gptq":
        with pytest.raises(SystemExit, match="'sliding_window' is 4"):
            run(f"convert model out.gguf {options}")


def test_a_text_has_no_special_tokens(folder):
    assert token_rows(llm.load(folder), "a<|im_end|>", 512).shape == (1, 11)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--weights q4_0 --data text", "--data is for"),
        ("--bits 4 --weights q4_0", "--bits chooses every scheme"),
        ("--method gptq", "need --weights"),
    ],
)
def test_options_that_do_not_go_together(run, options, message):
    with pytest.raises(SystemExit, match=message):
        run(f"convert model out.gguf {options}")


def test_a_text_is_the_same_however_it_was_saved(tmp_path):
    path = tmp_path / "text"
    path.write_bytes("\ufeffcafé\r\nau lait\r\n".encode())
    assert read_text(path) == "café\nau lait\n"
    for text, encoding in ("café", "cp1252"), ("café", "utf-16"), ("cafe", "utf-16-le"):
        path.write_text(text, encoding=encoding)
        with pytest.raises(ValueError, match="UTF-8"):
            read_text(path)


def test_rows_come_from_all_over_a_long_text(folder):
    lm = llm.load(folder)
    rows = token_rows(lm, "a" * 50_000 + "b" * 50_000, 512)
    assert [lm.tokenizer.decode(row) for row in rows] == ["a" * 256, "b" * 256]
    assert token_rows(lm, "abc", 512).shape == (1, 3)
