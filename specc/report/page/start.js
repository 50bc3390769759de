// Starts the page. A package's has no plan, and so only a header and tables.

function startPlan() {
  let width;
  onresize = () => {
    if (width === innerWidth) return;
    [width, sections] = [innerWidth, plan.groups.map(layerSection)];
    drawTimeline();
    followAddress();
  };
  onpopstate = followAddress;
  startSearch();
  drawRemedies();
  useArrows(byId("layers"), "summary, summary button, select, .row");
  startTimeline();
  drawMemory();
  drawLive(plan.fullest_stage);
  onresize();
}

drawHeader();
plan.tables.forEach(drawTable);
if (plan.rows) startPlan();
else for (const section of document.querySelectorAll(".of-plan")) section.remove();
