"""A client of the Bulkhead inference server, over its native socket.

    from bulkhead_client import Client

    with Client() as client:
        print(client.chat("Why is the sky blue?", max_tokens=200).text)

`AsyncClient` has the same methods for asyncio.
"""

from ._asyncio import AsyncClient, AsyncStream
from ._blocking import Client, Stream
from ._errors import (
    BulkheadError,
    BusyError,
    ContextError,
    DeadlineError,
    DeniedError,
    InvalidRequestError,
    UnavailableError,
)
from ._events import (
    Alternative,
    ArgumentsEvent,
    CallEvent,
    Choice,
    EmbeddingEvent,
    Event,
    FinishEvent,
    ProgressEvent,
    ReasoningEvent,
    Reply,
    ScoreEvent,
    StartEvent,
    TextEvent,
    TokenEvent,
    ToolCall,
)
from ._requests import (
    ChatOptions,
    CompletionOptions,
    EmbedOptions,
    Message,
    Prompt,
    RerankOptions,
    Routing,
)

__all__ = [
    "Alternative",
    "ArgumentsEvent",
    "AsyncClient",
    "AsyncStream",
    "BulkheadError",
    "BusyError",
    "CallEvent",
    "ChatOptions",
    "Choice",
    "Client",
    "CompletionOptions",
    "ContextError",
    "DeadlineError",
    "DeniedError",
    "EmbedOptions",
    "EmbeddingEvent",
    "Event",
    "FinishEvent",
    "InvalidRequestError",
    "Message",
    "ProgressEvent",
    "Prompt",
    "ReasoningEvent",
    "Reply",
    "RerankOptions",
    "Routing",
    "ScoreEvent",
    "StartEvent",
    "Stream",
    "TextEvent",
    "TokenEvent",
    "ToolCall",
    "UnavailableError",
]
