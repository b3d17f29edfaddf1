import json

import trio

import tercet


def infer(query: str, texts: list[str], context: tercet.Context) -> list[int]:
    documents = [{"id": number, "text": text} for number, text in enumerate(texts)]
    outputs = trio.from_thread.run(context.infer, "rank", {"query": query, "documents": documents})
    return [document["id"] for document in json.loads(outputs["best"][0])]
