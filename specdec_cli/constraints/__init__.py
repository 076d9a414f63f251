"""Schemas, grammars and thoughts as states of a constraint. Each implements `engine.constraint.Matcher`."""
