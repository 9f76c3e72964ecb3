"""The race of `g8.moe` against the expert layers that vLLM serves with."""
