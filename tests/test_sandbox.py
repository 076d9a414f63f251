"""What a chat template may do, and where it is stopped."""

import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from specdec_cli import SpecdecError
from specdec_cli.text import budget
from specdec_cli.text.sandbox import SandboxedTemplate


def render(source, **variables):
    return SandboxedTemplate(source).render(
        messages=[{"role": "user", "content": "{{ 1 + 1 }} é"}], **variables
    )


def repeated(start, step, times=99):
    return (
        f"{{% set n = namespace(s={start}) %}}{{% for a in range({times}) %}}{{% set {step} %}}{{% endfor %}}"
    )


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("{% generation %}{{ messages[0].content | tojson }}{% endgeneration %}", '"{{ 1 + 1 }} é"'),
        ("{{ '<a> & ' + 'b' | safe }}", "<a> & b"),
        ("{% for a, b in [(1, 2), (3, 4)] %}{{ a ~ b ~ loop.length }}{% endfor %}", "122342"),
        ("{{ '%s:%03d' % ('a', 7) }} {{ '{}'.format(10000000000) }}", "a:007 10000000000"),
        ("{{ ', '.join(messages | map(attribute='role')) }}{{ 'a\nb' | indent(2) }}", "usera\n  b"),
        (
            "{% set n = namespace(ids=[1]) %}{% set _ = n.ids.append(2) %}{{ n.ids.pop(0) }}{{ n.ids }}",
            "1[2]",
        ),
    ],
)
def test_a_template_has_jinjas_features(source, text):
    assert render(source) == text


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ messages.__class__ }}", "__class__"),
        ("{{ messages.append.__self__ }}", "__self__"),
        ("{{ namespace().__class__ }}", "__class__"),
        ("{{ '{0.__class__}'.format(messages) }}", "__class__"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "stopped"),
        ("{% macro m(n) %}{{ m(n - 1) ~ m(n - 1) if n }}{% endmacro %}{{ m(50) }}", "stopped"),
        ("{% for m in messages %}{% set _ = messages.append(1) %}{% endfor %}", "stopped"),
        ("{{ 9 ** 999999999 }}", "too large"),
        (repeated(9, "n.s = n.s * n.s"), "too large"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion"),
        ("{{ raise_exception('No system role') }}", "No system role"),
        ("{% if %}", "expression"),
    ],
)
def test_a_bad_template_is_refused_or_stopped(monkeypatch, source, cause):
    monkeypatch.setattr(budget, "SECONDS", 0.1)
    with pytest.raises(SpecdecError, match=cause):
        render(source)


@pytest.mark.parametrize(
    "source",
    [
        repeated("'x'", "n.s = n.s ~ n.s"),
        repeated("'x'", "n.s = n.s + n.s"),
        repeated("[1]", "n.s = n.s + n.s"),
        repeated("[1]", "_ = n.s.extend(n.s)"),
        repeated("[big]", "n.s = [n.s, n.s]"),
        repeated("[]", "_ = n.s.append(big[a:])", 999),
        repeated("[]", "n.s = namespace(before=n.s, text=big | upper)", 999),
        "{% for a in range(999) %}{{ big }}{% endfor %}",
        "{% set s %}{% for a in range(999) %}{{ big }}{% endfor %}{% endset %}",
        "{{ 'x' * 99999999 }}",
        "{{ 'x' | center(99999999) }}",
        "{{ 'x'.ljust(99999999) }}",
        "{{ '%99999999s' % 'x' }}",
        "{{ '{:>{}}'.format('x', 99999999) }}",
        "{{ big.replace('x', big[:999]) }}",
        "{{ big[:999] | join(big) }}",
        "{{ [[1]] | tojson(indent=99999999) }}",
        "{{ range(9999) | map('center', 9999) | list | length }}",
    ],
)
def test_a_template_is_stopped_before_it_takes_much_more_than_its_memory(monkeypatch, source):
    monkeypatch.setattr(budget, "BYTES", 1 << 20)
    template = SandboxedTemplate(source)
    tracemalloc.start()
    try:
        with pytest.raises(SpecdecError, match="limit of 1 MiB"):
            template.render(big="x" * 100_000)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_memory_that_a_template_has_let_go_does_not_count(monkeypatch):
    monkeypatch.setattr(budget, "BYTES", 1 << 20)
    assert render(repeated("''", "n.s = n.s + 'x' * 100", 2000) + "{{ n.s | length }}") == "200000"


def test_memory_that_another_thread_takes_does_not_count():
    taken = []
    with ThreadPoolExecutor(1) as other:

        def take():
            taken.append(other.submit(bytes, 300 << 20).result())

        assert render("{% set _ = take() %}" + repeated("''", "n.s = n.s ~ a") + "done", take=take) == "done"


def test_threads_render_one_template_at_the_same_time():
    template = SandboxedTemplate("{% set _ = meet(10) %}{{ number }}")
    barrier = threading.Barrier(3)
    with ThreadPoolExecutor(3) as pool:
        texts = pool.map(lambda number: template.render(meet=barrier.wait, number=number), range(3))
        assert list(texts) == ["0", "1", "2"]


def test_a_template_is_not_slowed_by_tracing():
    def tracers():
        return sys.gettrace(), tracemalloc.is_tracing()

    assert render("{{ tracers() }}", tracers=tracers) == str(tracers())


def test_a_template_that_looks_back_from_every_message_renders_200_exchanges():
    source = (
        "{% for m in turns %}{% set n = namespace(found=false) %}{% for j in range(loop.index0, -1, -1) %}"
        "{% if not n.found %}{% set n.found = true %}{{ turns[j] }}{% endif %}{% endfor %}{% endfor %}"
    )
    assert render(source, turns=["a"] * 400) == "a" * 400


def test_a_template_changes_only_its_own_copy_of_the_messages():
    messages = [{"role": "user", "content": [{"text": "a"}]}]
    template = SandboxedTemplate(
        "{{ messages[0].content.pop().text }}{% set _ = messages[0].clear() %}"
        "{% set _ = messages.append(1) %}"
    )
    assert template.render(messages=messages) == "a"
    assert messages == [{"role": "user", "content": [{"text": "a"}]}]
