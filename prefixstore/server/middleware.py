"""Deployments name this path in --middleware, so it must stay."""

from prefixstore.keeper.middleware import BuildBeforeServing

__all__ = ["BuildBeforeServing"]
