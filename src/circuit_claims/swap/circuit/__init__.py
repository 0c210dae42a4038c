"""The circuit behind a swap study: from the member's tokens, through a few heads and the supernodes, to the answer.

Layers and heads are chosen on discovery members alone, and then tested on the others. docs/claims.md has the rules.
"""
