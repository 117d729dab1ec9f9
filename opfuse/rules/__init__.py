"""The rule language: its grammar, checker, matcher and rewriter. docs/rules.md describes it."""
