// JupyterLab loads an extension as a module federation container. This one needs no build step.
{
  const here = document.currentScript.src;
  (window._JUPYTERLAB ??= {}).nbdist = {
    init() {},
    async get(name) {
      const { default: plugin } = await import(new URL(name, here));
      return () => ({ __esModule: true, default: plugin });
    },
  };
}
