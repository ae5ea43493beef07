// Keeps the page working across a dropped connection, and shows the progress of uploads.
//
// Gradio reloads the page after one failed request, which loses the results, and its heartbeat holds one of the
// browser's six connections to a host for as long as a tab is open. So `fetch` is wrapped: a failed request is
// repeated once the server answers again. Our heartbeat route answers at once, and is polled.
{
  const HEARTBEAT_INTERVAL_MS = 3000, RETRY_INTERVAL_MS = 500, HEARTBEAT_TIMEOUT_MS = 10000;
  const MAX_FAILURES_WHILE_ONLINE = 3;
  const PROXY_ERROR_STATUSES = [502, 503, 504];
  const EXPIRED_KEY = "rcnn-session-expired";
  const nativeFetch = fetch.bind(window);
  const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
  const isOffline = () => document.body.classList.contains("offline");
  const banners = Object.assign(document.createElement("div"), { id: "banners" });
  let hasSession = false, pendingCheck = null, outageController = new AbortController();

  // It contains the session's id. Gradio requests it once, possibly before this script runs.
  const heartbeatUrl = new Promise((resolve) => {
    new PerformanceObserver((entries, observer) => {
      const entry = entries.getEntries().find(({ name }) => name.includes("/gradio_api/heartbeat/"));
      if (!entry) return;
      observer.disconnect();
      resolve(entry.name);
    }).observe({ type: "resource", buffered: true });
  });

  const showBanner = (text) => {
    const banner = Object.assign(document.createElement("p"), { role: "status", textContent: text });
    document.body.append(banners);
    return banners.appendChild(banner);
  };

  const sendHeartbeat = async () => {
    try {
      const signal = AbortSignal.timeout(HEARTBEAT_TIMEOUT_MS);
      const response = await nativeFetch(await heartbeatUrl, { cache: "no-store", signal });
      return response.ok ? await response.json() : null;
    } catch {
      return null;
    }
  };

  const pollUntilConnected = async () => {
    let banner = null, reply;
    while (!(reply = await sendHeartbeat())) {
      banner ??= showBanner("The connection to the demo is lost. Reconnecting…");
      document.body.classList.add("offline");
      await sleep(RETRY_INTERVAL_MS);
    }
    if (reply.is_new && hasSession) {
      sessionStorage.setItem(EXPIRED_KEY, "true");
      location.reload();
      await new Promise(() => {}); // No request of the old page may reach the new session.
    }
    hasSession = true;
    if (!banner) return false;
    banner.remove();
    document.body.classList.remove("offline");
    outageController.abort(); // A request from before the outage may never be answered.
    outageController = new AbortController();
    for (const video of document.querySelectorAll("video")) if (video.error) video.load();
    return true;
  };

  // Resolves when the server answers, to whether there was an outage.
  const waitForServer = () => (pendingCheck ??= pollUntilConnected().finally(() => (pendingCheck = null)));

  const runHeartbeat = async (url) => {
    addEventListener("pagehide", () => nativeFetch(url, { method: "DELETE", keepalive: true }).catch(() => {}));
    for (;;) {
      await waitForServer();
      await sleep(HEARTBEAT_INTERVAL_MS);
    }
  };

  const sendWithRetry = async (send) => {
    for (let failureCount = 0; ; ) {
      if (isOffline()) await waitForServer();
      try {
        const response = await send();
        if (PROXY_ERROR_STATUSES.includes(response.status)) throw new TypeError(`status ${response.status}`);
        return response;
      } catch (error) {
        if (!(await waitForServer()) && ++failureCount >= MAX_FAILURES_WHILE_ONLINE) throw error;
      }
    }
  };

  const sendEvent = async (url, options) => {
    const response = await nativeFetch(url, { ...options, signal: outageController.signal });
    return new Response(await response.blob(), response); // The connection can drop within the body.
  };

  // `fetch` does not report the progress of a request's body.
  const sendForm = (url, form, onProgress) =>
    new Promise((resolve, reject) => {
      const request = new XMLHttpRequest();
      const { signal } = outageController;
      let hasProgressed = true;
      // An outage can leave the socket open but dead. A slow upload, which can delay the heartbeat, continues.
      const watchdog = setInterval(() => {
        if (signal.aborted && !hasProgressed) request.abort();
        hasProgressed = false;
      }, HEARTBEAT_TIMEOUT_MS);
      request.onloadend = () => clearInterval(watchdog);
      request.upload.onprogress = ({ loaded, total }) => {
        hasProgressed = true;
        onProgress(loaded / total);
      };
      request.onload = () => resolve(new Response(request.responseText, { status: request.status }));
      request.onerror = request.onabort = () => reject(new TypeError("the upload failed"));
      request.open("POST", url);
      request.send(form);
    });

  const uploadFile = async (url, form) => {
    const banner = showBanner(`Uploading ${form.get("files").name}`);
    const bar = banner.appendChild(document.createElement("progress"));
    try {
      return await sendWithRetry(() => sendForm(url, form, (fraction) => (bar.value = fraction)));
    } finally {
      banner.remove();
    }
  };

  window.fetch = (url, options) => {
    if (options?.body instanceof FormData) return uploadFile(url, options.body);
    if (options?.method === "POST") return sendWithRetry(() => sendEvent(url, options));
    return nativeFetch(url, options);
  };
  heartbeatUrl.then(runHeartbeat);

  if (sessionStorage.getItem(EXPIRED_KEY)) {
    sessionStorage.removeItem(EXPIRED_KEY);
    const banner = showBanner("The page was reloaded, because the demo no longer had its files.");
    setTimeout(() => banner.remove(), 10000);
  }
}
