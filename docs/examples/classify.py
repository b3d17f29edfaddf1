import io

from PIL import Image
from transformers import pipeline

import tercet

classifier = pipeline("image-classification", "microsoft/resnet-50")


def infer(image: bytes, top: int = 3) -> dict[str, float]:
    """Names what a picture shows, with the probability of each name."""
    try:
        picture = Image.open(io.BytesIO(image)).convert("RGB")
    except Exception as error:  # The fault is the caller's, so answer with 400.
        raise tercet.InferenceError(f"'image' is not a readable picture: {error}") from None
    guesses = classifier(picture, top_k=max(top, 0))
    return {guess["label"]: guess["score"] for guess in guesses}
