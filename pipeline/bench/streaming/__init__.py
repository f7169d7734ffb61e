"""pipeline-bench streaming: decode with too little memory, against what the drive allows."""
