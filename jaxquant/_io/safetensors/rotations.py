"""compressed-tensors' `transform_config`, which records how a model was rotated."""

from jaxquant._io.safetensors.config import Settings


def online_rotation(settings: Settings) -> Settings | None:
    """The first that is not folded into the weights, and so is a step the float model lacks."""
    transforms = settings.section("transform_config").section("config_groups")
    for transform in map(transforms.section, transforms.values):
        if not isinstance(uses := transform.get("apply", []), list):
            raise transform.refusal("apply", "must be a list")
        for use in uses:
            rotation = Settings({"apply": use}, transform.origin).section("apply")
            if rotation.get("location") not in ("weight_input", "weight_output"):
                return rotation
    return None
