"""Sends a real kernel the requests that JupyterLab's debugger sends."""

import itertools
import textwrap


class FrontEnd:
    def __init__(self, kernel):
        self.kernel, self.thread = kernel, 1
        self._numbers, self._marked = itertools.count(1), set()

    def send(self, command, **arguments):
        client = self.kernel.client
        content = {"type": "request", "seq": next(self._numbers), "command": command}
        message = client.session.msg("debug_request", content | {"arguments": arguments})
        client.control_channel.send(message)
        return message["msg_id"]

    def response(self, sent):
        while True:
            message = self.kernel.client.get_control_msg(timeout=60)
            if message["parent_header"]["msg_id"] == sent:
                return message["content"]

    def request(self, command, **arguments):
        return self.response(self.send(command, **arguments))

    def ask(self, command, **arguments):
        response = self.request(command, **arguments)
        assert response["success"], response
        return response.get("body")

    def turn_on(self):
        self.ask("initialize", clientID="test", adapterID="python3", pathFormat="path")
        self.ask("attach")

    def turn_off(self):
        self.ask("disconnect", restart=False, terminateDebuggee=False)

    def mark(self, path, *lines, **more):
        self._marked.add(str(path))
        breakpoints = [{"line": line, **more} for line in lines]
        self.ask("setBreakpoints", source={"path": str(path)}, breakpoints=breakpoints)

    def clear(self):
        for path in self._marked:
            self.mark(path)
        self.kernel.debug_events.clear()

    def begin(self, code, **more):
        """Run a cell, with a breakpoint on each line that ends in `# stop`."""
        code = textwrap.dedent(code).lstrip("\n")
        lines = [n for n, line in enumerate(code.splitlines(), 1) if line.endswith("# stop")]
        self.mark(self.ask("dumpCell", code=code)["sourcePath"], *lines, **more)
        return self.kernel.begin(code)

    def stops_at(self, *expected):
        """Wait until the stack is this, each frame as `name:line`. Select its first frame."""
        seen = []

        def arrived():
            while self.kernel.debug_events:
                if (event := self.kernel.debug_events.pop(0))["event"] == "stopped":
                    self.thread = event["body"]["threadId"]
                    stack = self.request("stackTrace", threadId=self.thread).get("body", {})
                    self.frames = stack.get("stackFrames", [])
                    seen.append(tuple(f"{f['name']}:{f['line']}" for f in self.frames))
            return bool(seen) and seen[-1] == expected

        try:
            self.kernel.until(arrived, 60)
        except AssertionError as error:
            raise AssertionError(f"It showed {seen}, and not {expected}.") from error
        self.select(self.frames[0]["name"])

    def select(self, name):
        """Click on a frame, and give its variables' values by scope."""
        self.frame = next(frame for frame in self.frames if frame["name"] == name)
        scopes = self.ask("scopes", frameId=self.frame["id"])["scopes"]
        self.variables = {scope["name"]: self.children(scope) for scope in scopes}
        return {
            scope: {name: each["value"] for name, each in variables.items()}
            for scope, variables in self.variables.items()
        }

    def children(self, parent):
        found = self.ask("variables", variablesReference=parent["variablesReference"])
        return {each["name"]: each for each in found["variables"]}

    def evaluate(self, code):
        arguments = {"expression": code, "context": "repl", "frameId": self.frame["id"]}
        response = self.request("evaluate", **arguments)
        return response["body"]["result"] if response["success"] else response["message"]

    def press(self, button):
        self.ask(button, threadId=1 if button in ("continue", "pause") else self.thread)

    def go_on(self, cell):
        self.clear()
        self.press("continue")
        return self.kernel.finish(cell)
