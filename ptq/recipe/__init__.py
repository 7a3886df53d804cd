"""Recipes: which layers are quantized, and how. Nothing here imports torch."""

from ptq.recipe.reading import Recipe, RecipeLike, builtin_descriptions, json_schema
from ptq.recipe.settings import InputSpec, LayerSettings, Spec, WeightSpec
