"""How a primitive is declared, prepared, run and differentiated."""
