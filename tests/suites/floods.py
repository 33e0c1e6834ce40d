"""Input that is dear to convert, framed ahead of time so that sending it holds up no other thread of the client."""

import base64
import random
import threading

from watching import dial, frame, upgrade


def mark(name):
    """Commands are answered in order, so its error comes once all before it has been dealt with."""
    return frame("conversation.item.retrieve", item_id="none", event_id=name)


def noise(samples, rate):
    audio = base64.b64encode(random.Random(0).randbytes(samples)).decode()
    return {"audio": audio, "format": "g711_ulaw", "sample_rate_hz": rate}


def long_append():
    """299 s, which is nearly all that a turn and a message may hold."""
    return frame("input_audio_buffer.append", **noise(299 * 32_000, 32_000))


def tiny_appends(rates):
    return b"".join(frame("input_audio_buffer.append", **noise(2, rate)) for rate in rates)


class Flooder:
    """A duplex session on a bare socket."""

    def __init__(self, server):
        self.connection, self.received = dial(server), b""
        self.connection.sendall(upgrade("/v1/duplex") + frame("session.update", session={}))
        self.wait_for(b"session.updated")

    def wait_for(self, word):
        while word not in self.received:
            more = self.connection.recv(1 << 16)
            assert more, self.received[-500:]
            self.received += more

    def start(self, script):
        """Sends it, and gives a thread that lives until the server has dealt with all of it."""

        def flood():
            self.connection.sendall(script + mark("the end"))
            self.wait_for(b"the end")

        thread = threading.Thread(target=flood, daemon=True)
        thread.start()
        return thread

    def close(self):
        """Fails unless the server took everything."""
        self.connection.close()
        assert b"the end" in self.received and self.received.count(b'{"type":"error"') == 1, self.received[-500:]
