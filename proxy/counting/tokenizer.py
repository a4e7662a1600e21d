"""What every in-process tokenizer offers. Its methods block, and several threads may call them at once."""

from collections.abc import Sequence

from proxy.prompt import Prompt


class TokenizerError(Exception):
    """A configured tokenizer cannot be loaded. The message is meant for the operator."""


class Tokenizer:
    name: str
    # What a server adds to a plain input, such as BOS.
    special_tokens = 0
    # The markers around each message when there is no template: 4 in ChatML and in Llama 3.
    tokens_per_message = 4
    # Whether the model's conversations are by definition framed by those markers, so that no template is needed.
    framed_plainly = False
    has_template = False

    def count(self, texts: Sequence[str]) -> list[int]:
        """The tokens in each text, with none added. Together the texts are no longer than about one slice."""
        raise NotImplementedError

    def render(self, prompt: Prompt) -> str:
        """The conversation as the model reads it. Only with `has_template`; raises whatever the template raises."""
        raise NotImplementedError
