"""The datatypes that activations travel as: their names, their codecs, and plugins.

`datatypes` and `plugins` import neither numpy nor zmq, since checking a flag needs them.
"""
