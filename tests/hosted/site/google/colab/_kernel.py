"""A model of the one way in which Colab's kernel calls nbdist's code differently."""

from ipykernel.ipkernel import IPythonKernel


class Kernel(IPythonKernel):
    def complete_request(self, stream, ident, parent):
        """It does not await the answer."""
        reply = self.do_complete(parent["content"]["code"], parent["content"]["cursor_pos"])
        self.session.send(stream, "complete_reply", reply, parent, ident)
