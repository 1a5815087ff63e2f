// Keeps nbdist's outputs true where JupyterLab alone would let them freeze. See replay.py.
//
// JupyterLab routes output only to cells that this page ran. So after a reload this takes the
// kernel's messages to their cells, in the notebook's model, which is what gets saved.

import { Adopted, outputsOf } from "./adopted.js";

const PENDING = "nbdist-pending-";
const OUTPUTS = ["display_data", "execute_result", "stream", "error"];
const BANNER = /^<div class="nbdist nbdist-gone">.*?<\/div>/;
const ENDINGS = {
  restarting: "the kernel was restarted",
  autorestarting: "the kernel died",
  terminating: "the kernel was shut down",
  dead: "the kernel ended",
};

const tagOf = (output) => output.metadata?.nbdist;

class Follower {
  #context;
  #panels;
  #adopted = new Map(); // By request: the runs that another page began.
  #pending = new Map(); // By request: the ids of the cells that this tab has sent, until they end.
  #sentHere = new Set(); // Those of them that this page sent, and not one before it.
  #askedAbout = new Set();
  #caughtUp = false; // Until then, news of a run is no use: what came before it is missing.
  #live = new Set(); // The ids of the displays that this kernel keeps redrawing.
  #ending = null; // Why the kernel is going. Its last outputs may still come.

  constructor(context, panels) {
    this.#panels = panels;
    this.#context = context;
    const session = context.sessionContext;
    session.iopubMessage.connect((_, message) => this.#hear(message));
    session.statusChanged.connect((_, status) => {
      if (status in ENDINGS) this.#markNotLive((this.#ending = ENDINGS[status]));
    });
    session.connectionStatusChanged.connect((_, status) => {
      if (status !== "connected") this.#markNotLive(this.#ending ?? "this page lost the kernel");
      else if (this.#ending) this.#end();
      else this.#askForReplay();
    });
    session.kernelChanged.connect((_, { newValue }) => {
      this.#end();
      this.#watch(newValue);
    });
    this.#watch(this.#kernel);
    // The kernel cannot see what is queued for it, so the tab remembers that through a reload.
    const remember = () => {
      if (this.#pending.size) sessionStorage.setItem(PENDING + this.#kernel?.id, JSON.stringify([...this.#pending]));
    };
    addEventListener("pagehide", remember);
    context.disposed.connect(() => removeEventListener("pagehide", remember));
  }

  get #kernel() {
    return this.#context.sessionContext.session?.kernel;
  }

  get #cells() {
    return this.#context.isDisposed ? [] : [...this.#context.model.cells].filter((c) => c.outputs);
  }

  #cell(id) {
    // The pages of a shared document would each add the same outputs.
    return this.#context.model?.collaborative ? undefined : this.#cells.find((cell) => cell.id === id);
  }

  #watch(kernel) {
    if (!kernel) return;
    this.#pending = new Map(JSON.parse(sessionStorage.getItem(PENDING + kernel.id)));
    sessionStorage.removeItem(PENDING + kernel.id);
    kernel.anyMessage.connect((_, { direction, msg: { header, metadata } }) => {
      if (direction !== "send" || header.msg_type !== "execute_request" || !metadata.cellId) return;
      this.#release(metadata.cellId);
      for (const [request, id] of this.#pending) if (id === metadata.cellId) this.#pending.delete(request);
      this.#pending.set(header.msg_id, metadata.cellId);
      this.#sentHere.add(header.msg_id);
    });
    if (kernel.connectionStatus === "connected") this.#askForReplay();
  }

  /** A busy kernel hears only its control channel. Every kernel takes this type of message. */
  #askForReplay() {
    const kernel = this.#kernel;
    this.#caughtUp = false;
    const header = {
      msg_id: `nbdist-${Math.random().toString(36).slice(2)}`,
      msg_type: "kernel_info_request",
      session: kernel.clientId,
      username: kernel.username,
      date: new Date().toISOString(),
      version: "5.3",
    };
    const request = { header, parent_header: {}, metadata: { nbdist: "replay" }, content: {} };
    kernel.sendControlMessage({ ...request, channel: "control", buffers: [] }, true).done.catch(() => {});
  }

  #hear({ header: { msg_type: kind }, parent_header: parent, content }) {
    const isOurs = (session) => session === this.#kernel?.clientId;
    if (kind === "nbdist_replay") return isOurs(parent.session) && this.#catchUp(content.runs);
    if (kind === "nbdist_run") {
      if (this.#caughtUp && !isOurs(content.session)) this.#adopt(content, true)?.stand(content);
      return;
    }
    if (content.execution_state === "idle") [this.#pending, this.#sentHere].forEach((each) => each.delete(parent.msg_id));
    if (tagOf(content)) this.#noteLiveness(content);
    if (kind === "update_display_data" && !tagOf(content)) this.#adopted.forEach((run) => run.update(content));
    if (isOurs(parent.session)) return;
    const run = this.#adopted.get(parent.msg_id);
    if (kind === "update_display_data") {
      if (tagOf(content)) this.#rewrite(content);
    } else if (kind === "clear_output") {
      run?.clear(content.wait);
    } else if (run && OUTPUTS.includes(kind)) {
      if (!(tagOf(content) && this.#rewrite(content))) run.add({ ...content, output_type: kind });
    } else if (tagOf(content) && !this.#caughtUp && !this.#askedAbout.has(parent.msg_id)) {
      this.#askedAbout.add(parent.msg_id); // When this page first asked, nbdist was not yet loaded.
      this.#askForReplay();
    }
  }

  /** Bring the cells from how they were saved to how they would stand had this page run them. */
  #catchUp(runs) {
    this.#caughtUp = true;
    const saved = Date.parse(this.#context.contentsModel?.last_modified) / 1000;
    for (const state of runs) {
      const ours = state.outputs.filter(tagOf);
      ours.forEach((output) => this.#noteLiveness(output));
      const known = this.#adopted.get(state.request);
      const isBehind = known ? known.running : state.running || state.changed > saved;
      const run = state.session === this.#kernel.clientId ? null : this.#adopt(state, false);
      if (run && isBehind) {
        run.begin(state.code);
        state.outputs.forEach((output) => run.add(output));
        run.stand(state);
      } else {
        ours.forEach((output) => this.#rewrite(output));
      }
    }
    const pending = [...this.#pending];
    const current = pending.findIndex(([request]) => runs.some((run) => run.running && run.request === request));
    for (const [request, cell] of current < 0 ? [] : pending.slice(current + 1)) {
      if (!this.#sentHere.has(request)) this.#adopt({ request, cell }, true)?.stand({ running: true });
    }
  }

  /** Take charge of a run's cell, unless this page has since run that itself. */
  #adopt({ request, cell: id, code }, afresh) {
    let run = this.#adopted.get(request);
    const cell = this.#cell(id);
    if (!run && cell && ![...this.#sentHere].some((sent) => this.#pending.get(sent) === id)) {
      this.#release(id);
      run = new Adopted(cell, this.#kernel, this.#panels);
      this.#adopted.set(request, run);
    }
    if (afresh && run && run.code === undefined) run.begin(code);
    return run;
  }

  #release(id) {
    for (const [request, run] of this.#adopted) {
      if (run.cell.id !== id) continue;
      run.dropPrompt();
      this.#adopted.delete(request);
    }
  }

  #noteLiveness(output) {
    const { display_id: id, live } = tagOf(output);
    if (live) this.#live.add(id);
    else this.#live.delete(id);
  }

  /** Whether the notebook has an output with this one's display id. */
  #rewrite({ data, metadata }) {
    const found = this.#find(metadata.nbdist.display_id);
    if (found && JSON.stringify(found.output.data) !== JSON.stringify(data)) {
      found.cell.outputs.set(found.index, { output_type: "display_data", data, metadata });
    }
    return Boolean(found);
  }

  #find(id) {
    for (const cell of this.#cells) {
      const index = outputsOf(cell).findIndex((output) => tagOf(output)?.display_id === id);
      if (index >= 0) return { cell, index, output: cell.outputs.get(index).toJSON() };
    }
  }

  #end() {
    this.#markNotLive(this.#ending ?? "the notebook left its kernel");
    this.#ending = null;
    this.#live.clear();
    for (const run of this.#adopted.values()) if (run.running) run.stand({ running: false, count: null });
    [this.#adopted, this.#pending, this.#sentHere].forEach((each) => each.clear());
  }

  #markNotLive(why) {
    const now = new Date();
    const time = now.toLocaleTimeString("en-GB", { hour: "2-digit", minute: "2-digit", second: "2-digit", timeZoneName: "short" });
    const words = `Not live: ${why} at ${now.toLocaleDateString("sv-SE")} ${time}.`; // Year first.
    for (const id of this.#live) {
      const { data, metadata } = this.#find(id)?.output ?? {};
      if (!data) continue;
      const text = (data["text/plain"] ?? "").replace(/^Not live: .*\n/, "");
      const marked = { "text/plain": `${words}\n${text}` };
      if (data["text/html"]) {
        const picture = data["text/html"].replace(BANNER, "").replaceAll('"nbdist-mount ', '"');
        marked["text/html"] = `<div class="nbdist nbdist-gone"><b>■ ${words}</b></div>${picture}`;
      }
      this.#rewrite({ data: marked, metadata });
    }
  }
}

const panelsOf = new WeakMap(); // A notebook may be open in several.

export default {
  id: "nbdist:outputs",
  description: "Keeps nbdist's outputs true across a page's reload and a kernel's end.",
  autoStart: true,
  activate(app) {
    app.docRegistry.addWidgetExtension("Notebook", {
      createNew(panel, context) {
        if (!panelsOf.has(context)) {
          panelsOf.set(context, []);
          new Follower(context, panelsOf.get(context));
        }
        panelsOf.get(context).push(panel);
      },
    });
  },
};
