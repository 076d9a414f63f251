"""Feeding a text stream as a model would."""


def streamed(stream, text, cuts):
    """Push the text's bytes in pieces that end at `cuts`, and return the answer and the thought."""
    data = text.encode()
    edges = sorted(cuts)
    spans = []
    for start, end in zip([0, *edges], [*edges, None]):
        if not stream.stopped:
            spans += stream.push(data[start:end], "target")
    spans += stream.finish()
    answer = "".join(span.text for span in spans if not span.thinking)
    thought = "".join(span.text for span in spans if span.thinking)
    return [answer, thought]
