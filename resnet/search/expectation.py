"""What the out-of-fold answers promise about new images."""

from resnet.report import uncertainty


def expected_interval(accuracy: float, training_images: int, new_images: int | None) -> tuple[float, float]:
    """Returns the 95% interval of the accuracy on so many new images, or on all of them. Both samples add noise."""
    count = training_images if new_images is None else 1 / (1 / training_images + 1 / new_images)
    return uncertainty.wilson_interval(accuracy, max(round(count), 1))


def describe(accuracy: float, training_images: int, held_out_images: int) -> str:
    """Returns the expected accuracy in words, with its interval; and that for the held-out split, if there is one."""
    low, high = expected_interval(accuracy, training_images, None)
    text = f"an accuracy of {accuracy:.1%} ({low:.1%} to {high:.1%}), from {training_images:,} out-of-fold answers"
    if not held_out_images:
        return text
    low, high = expected_interval(accuracy, training_images, held_out_images)
    return f"{text}; on {held_out_images:,} new images, {low:.1%} to {high:.1%}"
