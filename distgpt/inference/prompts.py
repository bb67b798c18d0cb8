"""How a prompt becomes the tokens that the model reads."""

from distgpt.data.normalize import normalize
from distgpt.data.vocabulary import Vocabulary
from distgpt.runs.checkpoint import Description


def encode_prompt(description: Description, prompt: str) -> tuple[str, list[int]]:
    """The prompt as the training text would spell it, and the tokens that the model reads for it."""
    vocabulary, prompt = description.vocabulary, normalize(prompt, description.settings.clean)
    if description.starts_at_bos:
        return prompt, [vocabulary.bos, *vocabulary.encode(prompt)]
    return prompt, vocabulary.encode(prompt) or [line_break(vocabulary)]


def line_break(vocabulary: Vocabulary) -> int:
    """A token that ends a line. Sub-words may never have a newline by itself, so this is the first merged."""
    text = next((token for token in vocabulary.tokens if token.endswith("\n")), None)
    return vocabulary.ids[text] if text else vocabulary.encode("\n")[0]
