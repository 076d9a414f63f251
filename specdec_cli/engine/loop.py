"""The decoding loop. Plain decoding is the same loop with no drafters."""

from collections.abc import Callable, Iterator
from time import perf_counter

from .policy import Policy
from .protocols import LanguageModel, Progress
from .rounds import Pick, Round
from .rule import TokenRule
from .tree import Node


def decode(
    target: LanguageModel,
    policy: Policy,
    rule: TokenRule,
    prompt: list[int],
    max_tokens: int,
    emit: Callable[[Pick], bool],
    progress: Progress | None = None,
) -> Iterator[Round]:
    """Yield rounds until `max_tokens` are picked or `emit`, which gets each pick, returns False."""
    text, end, going = list(prompt), len(prompt) + max_tokens, True
    target.read(text, progress)
    while going and len(text) < end:
        first, started = len(text) == len(prompt), perf_counter()
        # The prompt's pass has no guesses, so its shape is the same with and without speculation.
        nodes = policy.plan(text, 1 if first else end - len(text))
        planned = perf_counter()
        logits = target.evaluate(text, nodes)  # [node, vocabulary]
        verified = perf_counter()
        policy.observe(text, nodes, logits, verified - planned)

        # Pick from the target's logits. While the pick was guessed, the next logits are already here.
        rows, picks = dict(zip(nodes, logits)), []
        node: Node | None = nodes[0]
        while node and going:
            guesses = {token: child for token, child in node.children.items() if child in rows}
            adjusted = rule.adjusted(rows[node], text)
            own = rule.pick(adjusted, len(text))
            token = rule.settle_for(adjusted, own, guesses)
            policy.learn(node, token)
            node = guesses.get(token)
            picks.append(Pick(token, node, token != own, adjusted))
            text.append(token)
            rule.advance(token)
            going = emit(picks[-1])
        finished = perf_counter()
        if first and going:
            policy.prepare(text, end - len(text), progress)
        yield Round(nodes[1:], picks, planned - started, verified - planned, finished - verified)
