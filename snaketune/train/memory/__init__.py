"""How much GPU memory a run needs, and the choices that make it fit."""
