"""How a prompt becomes the tokens that the model reads."""

from distgpt.data.normalize import normalize
from distgpt.runs.checkpoint import Description


def encode_prompt(description: Description, prompt: str) -> tuple[str, list[int]]:
    """The prompt as the training text would spell it, and the tokens that the model reads for it."""
    vocabulary, prompt = description.vocabulary, normalize(prompt, description.settings.clean)
    if description.starts_at_bos:
        return prompt, [vocabulary.bos, *vocabulary.encode(prompt)]
    return prompt, vocabulary.encode(prompt or "\n")
