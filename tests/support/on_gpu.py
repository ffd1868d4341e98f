"""What the tests of both GPU APIs ask of a server, and how close it must come."""

import base64

import pytest

from support.agreement import complete

TOLERANCE = 0.1
PICTURE_TOLERANCE = 0.15
COSINE = 0.9995


def check_steps(server, prompt, steps):
    """As one reply, so that its steps are recorded and replayed, for as long as it has the expected
    tokens. A step is a list of the likeliest ids with their log-probabilities."""
    done = 0
    while done < len(steps):
        so_far = [*prompt, *(step[0][0] for step in steps[:done])]
        for token, top in zip(*complete(server, so_far, len(steps) - done), strict=True):
            step = steps[done]
            assert {id: top.get(id) for id, _ in step} == pytest.approx(dict(step), abs=TOLERANCE)
            done += 1
            if token != step[0][0]:
                break


def vectors(server, texts):
    reply = server.post("/v1/embeddings", {"input": texts})
    assert reply.status == 200, reply.text
    return [item["embedding"] for item in reply.json()["data"]]


def look(server, picture, text, count):
    url = "data:image/png;base64," + base64.b64encode(picture).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    request = {"messages": [{"role": "user", "content": content}], "max_tokens": count}
    request |= {"temperature": 0, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}
    reply = server.post("/v1/chat/completions", request)
    assert reply.status == 200, reply.text
    steps = reply.json()["choices"][0]["logprobs"]["content"]
    return [{top["id"]: top["logprob"] for top in step["top_logprobs"]} for step in steps]
