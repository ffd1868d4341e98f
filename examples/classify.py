"""Labels each line of stdin, all at once and as JSON. Usage: classify.py [SOCKET] < reviews.txt"""

import asyncio
import json
import sys

from bulkhead_client import AsyncClient

SCHEMA = {"enum": ["positive", "negative", "mixed"]}


async def label(client: AsyncClient, review: str) -> str:
    reply = await client.chat(f"Is this review positive or negative?\n{review}", json_schema=SCHEMA)
    return str(json.loads(reply.text))


async def main() -> None:
    reviews = sys.stdin.read().splitlines()
    async with AsyncClient(sys.argv[1] if len(sys.argv) > 1 else 8080) as client:
        labels = await asyncio.gather(*(label(client, review) for review in reviews))
    for verdict, review in zip(labels, reviews, strict=True):
        print(verdict, review, sep="\t")


asyncio.run(main())
