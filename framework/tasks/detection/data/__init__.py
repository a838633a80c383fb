"""Reading boxes from COCO, YOLO and Pascal VOC."""
