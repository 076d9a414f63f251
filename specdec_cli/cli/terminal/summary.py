"""What is said about a reply once it has ended."""

from dataclasses import dataclass

from rich.text import Text

from ...api.reply import Reply
from ...api.session import Session
from ...base.wording import worded
from ...drafters.model import ModelDrafter
from ...engine.rounds import TARGET
from .colours import colour_of
from .console import err, is_quiet, remark, warn
from .live import pace, tokens_in
from .spelling import as_typed

_TOKENS_TO_JUDGE_A_DRAFT = 8


@dataclass
class ReplyRecord:
    """What `--json` prints."""

    text: str
    thinking: str
    token_ids: list[int]
    finish_reason: str | None
    seed: int
    prompt_tokens: int
    cached_tokens: int
    load_seconds: float
    prefill_seconds: float
    decode_seconds: float
    tokens_per_second: float
    rounds: int
    drafted: int
    accepted: int
    accepted_by_source: dict[str, int]
    changed: int
    draft_helped: bool | None
    lossless: bool
    width_invariant: bool
    kernels: str


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def print_summary(reply: Reply) -> None:
    if not is_quiet():
        err.print(summary_line(reply), soft_wrap=not err.is_terminal)


def short_line(replies: list[Reply]) -> str:
    """The length and the speed of a reply, with any that continued it."""
    length = plural(tokens_in(replies), "token")
    seconds = sum(reply.decode_seconds for reply in replies)
    if not seconds:
        return length
    return f"{length} · {sum(reply.decoded_tokens for reply in replies) / seconds:.1f} tokens/s"


def summary_line(reply: Reply) -> Text:
    statistics = reply.statistics
    tokens = len(reply.token_ids)
    line = Text(plural(tokens, "token"), style="dim")
    if statistics.accepted:
        counts = {**statistics.accepted_by_source, TARGET: tokens - statistics.accepted}
        parts = (Text(f"{count} {source}", colour_of(source)) for source, count in counts.items())
        line += Text.assemble(" (", Text(", ").join(parts), ")")
    facts = [*pace(reply), f"prompt {reply.prefill_seconds:.2f} s", f"seed {reply.seed}"]
    return line.append("".join(f" · {fact}" for fact in facts))


def print_remarks_on_guesses(session: Session, reply: Reply) -> None:
    is_lossless = reply.rule.relaxed is None
    if is_lossless and reply.statistics.drafted and not session.target.profile.width_invariant:
        remark(
            "This back end rounds differently by batch width, "
            "so a near-tie may fall otherwise than with --plain."
        )
    if _draft_helped(session, reply) is False:
        remark("The draft did not help here; `specdec bench` compares it with no draft.", "yellow")


def print_warnings(replies: list[Reply]) -> None:
    """Say if the text of a reply, with any that continued it, was changed or cut."""
    reply = replies[-1]
    if reply.rule.relaxed is not None:
        changed = sum(part.statistics.changed for part in replies)
        warn(f"Lossy: {changed} tokens are not those that plain decoding would have picked.")
    if reply.ended_in_thought:
        cause = worded(t"{reply.cut_by or 'the model'}", as_typed)
        warn(
            f"No answer: {cause} ended the reply during its thinking. Allow more tokens, or pass --no-think."
        )
    elif reply.finish_reason == "length" and not reply.problem:
        remark(f"The answer was cut at the limit of --max-tokens {tokens_in(replies):,}.")
    if reply.finish_reason == "context":
        length = reply.prompt_tokens + len(reply.token_ids)
        warn(f"The context is full at {length:,} tokens, so the reply ends there.")


def reply_record(session: Session, reply: Reply, load_seconds: float) -> ReplyRecord:
    statistics = reply.statistics
    profile = session.target.profile
    return ReplyRecord(
        text=reply.text,
        thinking=reply.thinking,
        token_ids=reply.token_ids,
        finish_reason=reply.finish_reason,
        seed=reply.seed,
        prompt_tokens=reply.prompt_tokens,
        cached_tokens=reply.cached_tokens,
        load_seconds=load_seconds,
        prefill_seconds=reply.prefill_seconds,
        decode_seconds=reply.decode_seconds,
        tokens_per_second=reply.tokens_per_second,
        rounds=statistics.rounds,
        drafted=statistics.drafted,
        accepted=statistics.accepted,
        accepted_by_source=statistics.accepted_by_source,
        changed=statistics.changed,
        draft_helped=_draft_helped(session, reply),
        lossless=reply.rule.relaxed is None,
        width_invariant=profile.width_invariant,
        kernels=profile.kernels,
    )


def _draft_helped(session: Session, reply: Reply) -> bool | None:
    """Whether its accepted guesses saved more passes than drafting cost; None if that cannot be told."""
    if not session.draft or reply.decoded_tokens < _TOKENS_TO_JUDGE_A_DRAFT:
        return None
    saved = reply.statistics.accepted_by_source[ModelDrafter.source] * session.target.profile.token_seconds
    return saved > reply.statistics.seconds.draft
