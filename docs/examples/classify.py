import io

from PIL import Image
from transformers import pipeline

classifier = pipeline("image-classification", "microsoft/resnet-50")


def infer(image: bytes, top: int = 3) -> dict[str, float]:
    """Names what a picture shows, with the probability of each name."""
    guesses = classifier(Image.open(io.BytesIO(image)), top_k=top)
    return {guess["label"]: guess["score"] for guess in guesses}
