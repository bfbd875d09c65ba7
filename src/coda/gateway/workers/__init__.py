"""The pool of workers: finding them, watching their health, and placing requests on them."""
