import builtins

import torch
from transformers import pipeline

embedder = pipeline("feature-extraction", "sentence-transformers/all-MiniLM-L6-v2")
reranker = pipeline("text-classification", "cross-encoder/ms-marco-MiniLM-L6-v2")


def embed(texts):
    states = embedder(texts, truncation=True, return_tensors=True)
    return torch.nn.functional.normalize(torch.cat([tokens.mean(1) for tokens in states]))


# Put your own documents here. These are the help texts of Python's built-in functions.
functions = [each for each in vars(builtins).values() if type(each) is type(len)]
documents = [f"{each.__name__}: {each.__doc__[:200]}" for each in functions]
index = embed(documents)


def infer(query: str, top: int = 3) -> list[dict]:
    """Finds the 10 nearest documents by embedding, and orders those with a reranker."""
    nearest = [documents[row] for row in (index @ embed([query])[0]).topk(10).indices]
    scores = reranker([{"text": query, "text_pair": text} for text in nearest], truncation=True)
    hits = [{"text": t, "score": s["score"]} for t, s in zip(nearest, scores, strict=True)]
    return sorted(hits, key=lambda hit: -hit["score"])[: max(top, 0)]
