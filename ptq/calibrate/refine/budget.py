"""`tune`'s budget, which takes the place of the recipe's ceiling, and its result."""

import math
from dataclasses import dataclass

from ptq.errors import PtqError
from ptq.measure.ceiling import Standing, in_limits, main_metric, standing
from ptq.measure.estimates import Evaluation
from ptq.recipe import Recipe
from ptq.recipe.settings import Quality

# The budget for each kind of output.
_SUITS = {"kl": "max_kl", "score_error": "max_score_error", "cosine": "min_cosine"}


@dataclass(frozen=True)
class Tuning:
    """The result of `tune`."""

    ok: bool
    """Whether the budget is met. If not, this is the closest result."""
    measured: float
    """What the budget limits: the size in bytes, or a distance on the held-out data."""
    recipe: Recipe
    """The tuned recipe. With the same calibration batches, it reproduces the tuned model."""
    evaluation: Evaluation
    dynamic_layers: tuple[str, ...]
    float_layers: tuple[str, ...]
    dynamic_share: float
    """Each share is of the weights that the starting recipe quantizes."""
    float_share: float
    eight_bit_layers: tuple[str, ...] = ()
    """Those that the starting recipe has in 4 bits."""
    eight_bit_share: float = 0.0
    adjusted_layers: tuple[str, ...] = ()
    """Those that got other settings, such as GPTQ, in the same formats."""
    adjusted_share: float = 0.0


@dataclass(frozen=True)
class Budget:
    """One limit: one of a recipe's `quality`, or on the drop in a task's metric, or on the size."""

    max_kl: float | None = None
    max_drop: float | None = None
    max_size: int | None = None
    min_cosine: float | None = None
    max_score_error: float | None = None

    def __post_init__(self) -> None:
        if sum(limit is not None for limit in vars(self).values()) != 1:
            raise PtqError(
                "give one budget: --max-kl, --min-cosine, --max-score-error, --max-drop or "
                "--max-size (in Python, max_kl and so on)"
            )
        if not isinstance(self.limit, int | float) or not 0 <= self.limit < math.inf:
            raise PtqError(f"a budget is a number, 0 or more; got {self.limit!r}")
        if self.max_drop is not None and self.max_drop >= 1:
            raise PtqError(f"the drop is a fraction, such as 0.01 for 1%; got {self.max_drop:g}")
        if self.min_cosine is not None and self.min_cosine > 1:
            raise PtqError(f"a cosine is at most 1; got {self.min_cosine:g}")

    @property
    def limit(self) -> float:
        return next(limit for limit in vars(self).values() if limit is not None)

    @property
    def is_for_classes(self) -> bool:
        """Whether an unnamed output is taken to hold class scores."""
        return self.min_cosine is None and self.max_score_error is None

    def measured(self, found: Evaluation) -> float:
        """The distance that the budget limits."""
        if self.max_drop is not None:
            return _drop(found)
        cosine = found.cosine if found.embedding_cosine is None else found.embedding_cosine
        value = cosine if self.min_cosine is not None else found.relative_score_error
        if (value := found.kl if self.max_kl is not None else value) is None:
            own = next(key for name, key in _SUITS.items() if getattr(found, name) is not None)
            scores = " If an output holds class scores, name it with --logits." * (own != "max_kl")
            flag = "--" + own.replace("_", "-")
            raise PtqError(f"this model's outputs take the budget {flag} ({own}).{scores}")
        return value

    def standing(self, found: Evaluation) -> Standing:
        if self.max_size is not None:  # any distance is within it
            words = standing(found, Quality(max_kl=1, min_cosine=0, max_score_error=1)).words
            words = words.partition(", against")[0]
            return Standing(0, 0, 0, words, main_metric(found))
        value = self.measured(found)
        if self.max_drop is None:
            return standing(
                found, Quality(**{k: v for k, v in vars(self).items() if v is not None})
            )
        drop = in_limits(value, self.max_drop)
        # It has no interval, so a low end of 0 keeps a few samples from deciding.
        return Standing(drop, 0, drop, f"drop {value:.3g}, against at most {self.limit:g}", "kl")


def _drop(found: Evaluation) -> float:
    if found.perplexity and found.float_perplexity:
        return found.perplexity / found.float_perplexity - 1
    for name in ("accuracy", "answer_f1"):
        if (before := getattr(found, f"float_{name}")) == 0:
            raise PtqError(
                "the float model has no accuracy to drop: it gets no held-out label right"
            )
        if before is not None:
            return 1 - getattr(found, name) / before
    raise PtqError("a budget for the drop needs labelled data, or a causal language model")
