"""The expression compiler: expressions, their derivatives, polynomials and programs."""
