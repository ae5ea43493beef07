"""The regions that activate a unit most strongly, as in figure 4 of Girshick et al. (2014)."""

from rcnn_train.units.image_grid import draw_sheet
from rcnn_train.units.ranking import Ranking, Units, open_network, rank_regions
from rcnn_train.units.visualization import visualize_units

__all__ = ["Ranking", "Units", "draw_sheet", "open_network", "rank_regions", "visualize_units"]
