"""Counting tokens, and judging whose count is billed.

A *tokenizer* runs in this process: the model's own, a tiktoken vocabulary, or the estimate. A *server tokenizer* is an
inference server's tokenize routes. `Counter` asks the best of them that can answer, and says which kind it was.
"""

from proxy.counting.counter import Counter
from proxy.counting.tokenizer import TokenizerError

__all__ = ["Counter", "TokenizerError"]
