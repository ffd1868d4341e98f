"""Streams the answer to a question. Usage: chat.py "Why is the sky blue?" [SOCKET]"""

import sys

from bulkhead_client import Client

with Client(sys.argv[2] if len(sys.argv) > 2 else 8080) as client:
    stream = client.stream_chat(sys.argv[1], max_tokens=200)
    for piece in stream.text():
        print(piece, end="", flush=True)
    print()
    print(stream.reply().finish.generated_tokens, "tokens", file=sys.stderr)
