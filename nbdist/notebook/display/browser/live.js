// Puts live views in place of the static pictures that outputs hold. See live.py.

const MAX_VIEWS = 32;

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
  const mounts = document.getElementsByClassName("nbdist-mount");
  let announced = false;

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

  model.on("msg:custom", async (message, buffers) => {
    if (!message.at) heard.add(message.name); // The rest of a chart is no use without its start.
    const kinds = await loading;
    for (const id of message.views) {
      const view = views.get(id) ?? new kinds[message.kind]();
      views.delete(id);
      views.set(id, view);
      view.update(message, buffers);
    }
    for (const id of [...views.keys()].slice(0, -MAX_VIEWS)) views.delete(id);
    attach();
  });

  // The kernel has gone. JupyterLab's extension says more, where it is installed.
  model.on("comm_live_update", () => {
    const words = `not live since ${new Date().toLocaleTimeString()}`;
    for (const { element } of views.values()) element.querySelector(".nbdist-stamp")?.replaceChildren(words);
  });

  // This runs before the next paint, so a picture that is rewritten never shows through.
  const observer = new MutationObserver(attach);
  observer.observe(document.body, { childList: true, subtree: true });
  // A canvas does not follow the theme, which front ends announce in the body's attributes.
  const theme = new MutationObserver(() => views.forEach((view) => view.refresh()));
  theme.observe(document.body, { attributes: true });
  // After a reload the kernel has views that this page lacks. The pause lets new ones arrive.
  setTimeout(() => tell({ has: [...heard] }), 300);
  return () => [observer, theme].forEach((each) => each.disconnect());
}

export default { initialize };
