"""Options of the server."""

from dataclasses import dataclass

from knover.config.schema import option


@dataclass(frozen=True)
class ServerOptions:
    """The server"""

    host: str = option("127.0.0.1", "The address to listen on. 0.0.0.0 is every interface.")
    port: int = option(
        8233, "The port to listen on. 0: any free one.", conf_defaults={"run_server": 8088}, at_least=0, below=65536
    )
    api_name: str = option("chitchat", "The last part of Knover's route, /api/NAME.")
    bot_name: str = option("Knover", "The name in replies, and the model's id.")
    api_key: str = option("", "What clients must send as a bearer token. Unset: nothing.", is_secret=True)
    allowed_hosts: str = option(
        "", "Host names to answer to besides loopback's, such as a proxy's, separated by commas. * is any."
    )
    allowed_origins: str = option(
        "", "Origins of the web apps that may call the server (CORS), separated by commas. * is any."
    )
    log_requests: bool = option(True, "Log a line for each request, without its text.")
    max_connections: int = option(512, "The most open connections. Beyond it, idle ones are closed.", at_least=1)
    client_timeout_seconds: float = option(
        30.0, "How long a client may take to send its request, or go without reading the response.", above=0
    )
    max_request_bytes: int = option(262144, "The largest body of a request.", at_least=1)
    max_request_turns: int = option(256, "The most messages, turns or knowledge items in one request.", at_least=1)
    max_request_choices: int = option(8, "The most replies that one request may ask for with n.", at_least=1)
    max_request_tokens: int = option(1024, "A request's max_tokens is lowered to this.", at_least=1)
    max_concurrent: int = option(16, "The most replies that are written at once. Further requests wait.", at_least=1)
    max_queue: int = option(64, "The most requests that may wait. The next one gets status 429.", at_least=1)
    max_batch_tokens: int = option(
        0,
        "The most tokens in one forward pass: of a prompt, of the reranker, or one for each sequence. Fewer let a new "
        "request start sooner, and more raise throughput. 0: 128 on a CPU, and 2,048 on a GPU.",
        at_least=0,
    )
    block_size: int = option(16, "The tokens in a block of the prefix cache.", at_least=1)
    num_blocks: int | None = option(
        None,
        "The blocks of the prefix cache, which spares encoding the same beginning again. 0 turns it off. "
        "Unset: enough for max_cache_tokens.",
        at_least=0,
    )
    drain_seconds: float = option(30.0, "How long accepted requests may take after SIGTERM.", at_least=0)

    def blocks_for(self, cache_tokens: int) -> int:
        """num_blocks, or if that is unset, as many as hold so many tokens."""
        return cache_tokens // self.block_size if self.num_blocks is None else self.num_blocks
