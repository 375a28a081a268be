// Follow the pages' own links without loading the app again: Streamlit redraws on popstate.
if (!window.toolmeterLinks) {
  window.toolmeterLinks = true;
  document.addEventListener("click", (event) => {
    // On a phone the sidebar covers the page that was just chosen.
    if (innerWidth < 768 && event.target.closest(".stSidebar a")) {
      document.querySelector("[data-testid=stSidebarCollapseButton] button")?.click();
    }
    const link = event.target.closest(".tm a[href^='./']");
    if (!link || event.button || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    const target = document.getElementById(link.dataset.target);
    if (target) return target.scrollIntoView();
    history.pushState({}, "", link.href);
    dispatchEvent(new PopStateEvent("popstate"));
    if (!("stay" in link.dataset)) document.querySelector(".stMain").scrollTo(0, 0);
  });
}
