"""Seeded mutations of text files. `RCNN_FUZZ_ROUNDS` sets the number of rounds."""

import os
import re

ROUNDS = int(os.environ.get("RCNN_FUZZ_ROUNDS", 120))
TOKENS = [
    *b'null true [] {} [[]] "" -1 0 1e400 NaN 1e14 .. / ~x \\ " , ; : < > & &#0; *a &a ! % \\u0000'.split(),
    *(b"", b"\0", b"\n", b"\r", b"\xff", b"\x1b[2J", b"9" * 5000, b"x" * 300, "²".encode(), b'{"a": 1}'),
]


def mutate_content(content, generator):
    pieces = re.findall(rb'"[^"\n]*"|[\w.]+|.', content, re.DOTALL) or [b""]
    word_indices = [index for index, piece in enumerate(pieces) if len(piece) > 1 or piece.isalnum()] or [0]
    for _ in range(generator.choice([1, 1, 2, 4])):
        position = (
            generator.choice(word_indices) if generator.random() < 0.8 else generator.randrange(len(pieces))
        )
        token = generator.choice(TOKENS)
        pieces[position] = generator.choice([token, token, b'"%s"' % token, generator.choice(pieces)])
    return b"".join(pieces)
