"""The datatypes that activations travel as: their names, their codecs, and plugins.

`datatypes` imports neither numpy nor zmq, since checking a flag needs it.
"""
