"""`announce KEY [PORT]` or `find KEY`: one side of discovery alone. Run it only in a namespace."""

import logging
import sys
import time

from pipeline import ContextParams
from pipeline.address import Address
from pipeline.cluster.discovery import Announcer, Finder
from pipeline.comm.keys import key_of
from tests.ports import echo_port, free_address

if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    role, key, *port = sys.argv[1:]
    params = ContextParams(join=True, cluster_key=key)
    if role == "announce":
        address = Address("0.0.0.0", int(port[0]) if port else free_address().port)
        with echo_port(key_of(params), address):
            Announcer(params, address)
            time.sleep(600)
    else:
        finder, last = Finder(params), None
        while True:
            if (found := finder.addresses()) != last:
                print(*(last := found), flush=True)
            time.sleep(0.02)
