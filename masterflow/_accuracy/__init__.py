"""How good an answer is: the pilot, the checks and the scales; and `Auto`, with its budget."""

from masterflow._accuracy.advice import advising
from masterflow._accuracy.answer import answer, draft
from masterflow._accuracy.auto import Auto
