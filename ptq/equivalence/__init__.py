"""The checks that every export format shares, and their verdict. See docs/equivalence.md."""

from ptq.equivalence.verdict import Findings, Verdict, relative_l2
