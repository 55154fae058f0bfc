"""Analyses of one or more results: model selection, parameter recovery, tastes and items."""
