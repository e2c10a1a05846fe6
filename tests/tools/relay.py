"""Passes frames between two interfaces. It can record them, and can flip one bit of one RoCE packet."""

import argparse
import select
import socket
import time

import frames

ETH_P_ALL = 3
IDLE_LIMIT = 120  # Seconds, after which whoever started us is taken to be gone.


class Flipper:
    """Flips a bit `offset` bytes after the BTH, in the packet of that opcode which `skip` others come before."""

    def __init__(self, opcode, skip, offset, mend):
        self.opcode, self.skip, self.offset, self.mend = opcode, skip, offset, mend
        self.seen = []

    def __call__(self, frame):
        packet = frames.Roce.parse(frame)
        if not packet or packet.opcode != self.opcode:
            return
        name = (packet.qp, packet.psn)
        fresh = name not in self.seen and len(self.seen) <= self.skip
        if fresh:
            self.seen.append(name)

        # A retransmission must not undo a mended flip, and must get past one that is not mended.
        if self.seen[self.skip:] == [name] and (fresh or self.mend):
            frame[packet.body + self.offset] ^= 0x10
            if self.mend:
                packet.mend_icrc()
            print("flipped", flush=True)


def open_interface(name):
    interface = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
    interface.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 << 20)
    interface.bind((name, ETH_P_ALL))
    return interface


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("interfaces", nargs=2)
    parser.add_argument("--record", metavar="PCAP")
    parser.add_argument("--flip", nargs=3, type=int, metavar=("OPCODE", "SKIP", "OFFSET"))
    parser.add_argument("--mend", action="store_true", help="give the flipped packet a right ICRC")
    arguments = parser.parse_args()

    left, right = map(open_interface, arguments.interfaces)
    flip = arguments.flip and Flipper(*arguments.flip, arguments.mend)
    capture = arguments.record and open(arguments.record, "wb", buffering=0)
    if capture:
        capture.write(frames.PCAP_HEADER)
    print("relaying", flush=True)

    while readable := select.select([left, right], [], [], IDLE_LIMIT)[0]:
        for source in readable:
            frame = bytearray(source.recv(65535))
            if flip:
                flip(frame)
            if capture:
                capture.write(frames.pcap_record(frame, time.time()))
            (right if source is left else left).send(frame)


if __name__ == "__main__":
    main()
