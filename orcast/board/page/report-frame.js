// Displays and downloads the reports that the server renders.

const DOWNLOAD_URL_LIFETIME_MS = 60_000;

/**
 * Shows a self-contained page. The board's security policy blocks inline styles, so they are adopted through the CSSOM.
 * @param {HTMLIFrameElement} frame
 * @param {string} html
 */
export function renderReportFrame(frame, html) {
  const [styleElement, styles] = /<style>(.*?)<\/style>/s.exec(html) ?? ["", ""];
  frame.onload = () => {
    const frameWindow = /** @type {Window & typeof globalThis} */ (frame.contentWindow);
    const styleSheet = new frameWindow.CSSStyleSheet();
    styleSheet.replaceSync(styles);
    frameWindow.document.adoptedStyleSheets = [styleSheet];
    const root = frameWindow.document.documentElement;
    new ResizeObserver(() => (frame.style.height = `${root.offsetHeight}px`)).observe(root);
  };
  frame.srcdoc = html.replace(styleElement, "");
}

/**
 * @param {Blob} blob
 * @param {string} fileName
 */
export function downloadBlob(blob, fileName) {
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: fileName });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), DOWNLOAD_URL_LIFETIME_MS);
}
