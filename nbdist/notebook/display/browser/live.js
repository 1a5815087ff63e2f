// Puts live views in place of the static pictures that outputs hold. See live.py.

const MAX_VIEWS = 32;
const PULSES_MISSED = 4;
const ANSWER_MS = 60_000;

const stampOf = ({ element }) => element.querySelector(".nbdist-stamp");
const isLive = (view) => stampOf(view)?.textContent === "live";

function fromBase64(text) {
  const letters = atob(text);
  const bytes = new Uint8Array(letters.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = letters.charCodeAt(i);
  return new DataView(bytes.buffer);
}

/** A widget's script is one blob, so its modules' relative imports are pointed at other blobs. */
async function load(modules) {
  const urls = {};
  for (const [name, source] of modules) {
    const linked = source.replace(/from "\.\/(.+?)"/g, (_, other) => `from "${urls[other]}"`);
    urls[name] = URL.createObjectURL(new Blob([linked], { type: "text/javascript" }));
  }
  return {
    dashboard: (await import(urls["dashboard.js"])).Dashboard,
    timeline: (await import(urls["timeline.js"])).Timeline,
    chart: (await import(urls["chart.js"])).Chart,
  };
}

async function initialize({ model }) {
  const loading = load(model.get("modules"));
  const views = new Map();
  const heard = new Set();
  const sources = new WeakMap(); // For each view, the name under which the kernel updates it.
  const mounts = document.getElementsByClassName("nbdist-mount");
  let announced = false;
  const stale = []; // The views that said "live" when the kernel fell silent.
  let silence, answering;

  function tell(message) {
    try {
      model.send(message);
    } catch {
      // The kernel has gone, and anywidget gives no way to ask that first.
    }
  }

  function attach() {
    for (const mount of [...mounts]) {
      const view = views.get(/nbdist-view-(\w+)/.exec(mount.className)?.[1]);
      if (!view || view.element.isConnected) continue;
      mount.replaceChildren(view.element);
      view.refresh();
      if (!announced) tell({ mounted: true });
      announced = true;
    }
  }

  function markStale(since) {
    for (const view of [...views.values()].filter(isLive)) {
      stampOf(view).textContent = `not live since ${since.toLocaleTimeString()}`;
      view.element.classList.add("nbdist-stale");
      stale.push(view);
    }
  }

  function markLive() {
    for (const view of stale.splice(0)) {
      stampOf(view).textContent = "live";
      view.element.classList.remove("nbdist-stale");
    }
  }

  model.on("msg:custom", async (message, buffers) => {
    markLive();
    if (message.pulse) {
      clearTimeout(silence);
      silence = setTimeout(markStale, PULSES_MISSED * message.pulse * 1000, new Date());
      answering ??= setInterval(() => tell({}), ANSWER_MS);
      return;
    }
    if (!message.at) heard.add(message.name);
    buffers = message.base64?.map(fromBase64) ?? buffers;
    const kinds = await loading;
    for (const id of message.views) {
      if (message.at && !views.has(id)) continue; // The rest of a view is no use without its start.
      const view = views.get(id) ?? new kinds[message.kind]();
      views.delete(id);
      views.set(id, view);
      sources.set(view, message.name);
      view.update(message, buffers);
    }
    for (const [id, view] of views) if (sources.get(view) === message.name && !message.views.includes(id)) views.delete(id);
    for (const [id, view] of [...views].slice(0, -MAX_VIEWS)) if (!isLive(view)) views.delete(id);
    attach();
  });

  // The kernel has gone. JupyterLab's extension says more, where it is installed.
  model.on("comm_live_update", () => markStale(new Date()));

  // This runs before the next paint, so a picture that is rewritten never shows through.
  const observer = new MutationObserver(attach);
  observer.observe(document.body, { childList: true, subtree: true });
  // A canvas does not follow the theme, which front ends announce in the body's attributes.
  const theme = new MutationObserver(() => views.forEach((view) => view.refresh()));
  theme.observe(document.body, { attributes: true });
  // After a reload the kernel has views that this page lacks. The pause lets new ones arrive.
  setTimeout(() => tell({ has: [...heard] }), 300);
  return () => {
    [observer, theme].forEach((each) => each.disconnect());
    clearInterval(answering);
  };
}

export default { initialize };
