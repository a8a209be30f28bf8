// Fits a frame to its page. A click there follows its link, and plays the stretch that it names.
function sieveFrame(frame) {
  const page = frame.contentDocument;
  new ResizeObserver(() => (frame.style.height = `${page.body.offsetHeight + 2}px`)).observe(page.body);
  page.addEventListener("click", (event) => {
    const link = event.target.closest("a[href^='#']");
    const span = event.target.closest("[data-start]")?.dataset;
    const player = frame.closest("#result") && document.getElementById("player");
    if (link) event.preventDefault();
    if (span && player) {
      player.currentTime = span.start;
      player.ontimeupdate = () => {
        if (player.currentTime < span.end) return;
        player.ontimeupdate = null;
        player.pause();
      };
      player.play().catch(() => {}); // A browser cannot play all that FFmpeg reads.
      player.scrollIntoView({ block: "nearest" });
    } else if (link) {
      const target = page.getElementById(link.getAttribute("href").slice(1));
      target.closest("details")?.setAttribute("open", "");
      target.scrollIntoView({ block: "center" });
    }
  });
}
