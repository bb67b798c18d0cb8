"""Token healing: continuing a prompt that may end inside a token.

Training never shows " the" + "re", only " there". So a model that reads the tokens of "over the" concludes
that the word is over, and one that reads a final space expects no word at all. The cure is to consider each
place where the token that reaches past the prompt could begin. For each, the model reads the text up to that
place, and its next token must begin with the rest. The model's own probabilities weight these starts.
"""

from functools import cache

from distgpt.data.vocabulary import Vocabulary
from distgpt.inference.decoding import Decoder, Start, log_sum_exp, shared_length
from distgpt.inference.prompts import line_break
from distgpt.runs.checkpoint import Description


def possible_starts(description: Description, prompt: str, tokens: list[int]) -> list[Start]:
    """The first is the prompt's own `tokens`. With characters it is the only one."""
    vocabulary, starts = description.vocabulary, [Start(tokens)]
    opening = [vocabulary.bos] if description.starts_at_bos else []
    for overlap, allowed in _reaching_past(vocabulary, prompt).items():
        starts.append(Start([*opening, *vocabulary.encode(prompt.removesuffix(overlap))], overlap, allowed))
    if not _shared(starts):  # Their first tokens can be compared only if they follow something.
        starts = [start._replace(tokens=[line_break(vocabulary), *start.tokens]) for start in starts]
    # All lose the same tokens to fit the context, so that the model reads what they share only once.
    excess = max(len(start.tokens) for start in starts) - description.shape.context
    dropped = max(0, min(excess, _shared(starts) - 1))
    return [start._replace(tokens=start.tokens[dropped:]) for start in starts]


def weigh_starts(decoder: Decoder, starts: list[Start]) -> list[dict[int, float]]:
    """For each start and each token that it allows, the log-probability of both, given the prompt."""
    after, shared, weighed = cache(decoder.log_probs_after), _shared(starts), []
    for start in starts:
        tokens = tuple(start.tokens)
        path = sum(after(tokens[:place])[tokens[place]] for place in range(shared, len(tokens)))
        log_probs = after(tokens)
        weighed.append({token: path + log_probs[token] for token in start.allowed or range(len(log_probs))})
    log_total = log_sum_exp([log_prob for one in weighed for log_prob in one.values()])
    return [{token: log_prob - log_total for token, log_prob in one.items()} for one in weighed]


def _reaching_past(vocabulary: Vocabulary, prompt: str) -> dict[str, list[int]]:
    """For each end of the prompt that longer tokens begin with, those tokens."""
    found: dict[str, list[int]] = {}
    if prompt:
        for token, length in enumerate(vocabulary.lengths):
            if length > 1 and prompt[-1] in (text := vocabulary.tokens[token]):
                for size in range(1, length):
                    if prompt.endswith(text[:size]):
                        found.setdefault(text[:size], []).append(token)
    return found


def _shared(starts: list[Start]) -> int:
    return shared_length(start.tokens for start in starts)
