"""`describe_backends`: which backends run here, and why the others do not."""

from jaxquant._backends.choice import KERNELS, current_choice, why_missing
from jaxquant._backends.cpu.handlers import why_no_handlers
from jaxquant._backends.cpu.library import library
from jaxquant._backends.cuda.library import why_no_cuda


def describe_backends() -> str:
    """Describes each backend: the build that runs here, or why it is missing.

    Returns:
      The text that the `jaxquant` command prints, which ends with the backend in use.

    Example:
      >>> jq.describe_backends().splitlines()[:2]
      ['Backends:', '  jax     available']
    """
    builds, refusal = library().builds, why_no_handlers()
    lines = ["Backends:", "  jax     available"]
    for kernel in KERNELS:
        why = refusal if kernel in builds else why_missing(kernel)
        lines.append(
            f"  {kernel:<8}{f'missing: {why}' if why else f'available ({builds[kernel]})'}"
        )
    lines.append(f"  cuda    {f'missing: {why}' if (why := why_no_cuda()) else 'available'}")
    name, fastest = current_choice().name, "jax" if refusal else ["jax", *builds][-1]
    detail = f" ({fastest} on the CPU)" if name == "auto" else ""
    return "\n".join([*lines, "", f"Default: {name}{detail}"])
