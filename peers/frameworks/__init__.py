"""Callbacks for transformers and Lightning. They only translate: the rules are in `guards` and `peer`."""
